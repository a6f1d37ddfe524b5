"""The long commands, one module each. The CLI, the web page and the pytest plugin call them."""

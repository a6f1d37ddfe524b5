"""The web page and the HTML report: rendered here, over the same service as the commands."""

"""The web pages and the HTML report, rendered with Jinja from the API that commands use too."""

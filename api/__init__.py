"""Ways in: the command line, the HTTP routes and the web page."""

"""The HTTP service: its routes and schemas, the token, and what the routes read."""

"""Runs one study: admits it, holds its lease, and passes its workers' requests to the coordinator."""

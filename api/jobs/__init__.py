"""The service's queue, and the Ray jobs that run its studies."""

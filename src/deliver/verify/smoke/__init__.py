"""The checks that run inside an image."""

"""The way from PyTorch to a server."""

"""Requests and their scheduling. Nothing here imports PyTorch or a back end."""

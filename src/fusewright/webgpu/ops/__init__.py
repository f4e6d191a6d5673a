"""The engine's ops, as plain functions whose first argument is the `Core`.

Those that `engine.py` binds as methods of `ComputeEngine` call that argument `self`.
"""

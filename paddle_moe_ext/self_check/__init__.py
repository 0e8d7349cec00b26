"""`paddle-moe-ext --all`: every operator on the user's device, against the CPU's portable path.

operators.py and situations.py say what is checked, comparison.py how, and runner.py reports it.
"""

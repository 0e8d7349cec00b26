"""`paddle-moe-ext --all`: every operator on the user's device, against the CPU's portable path.

tokens.py, experts.py and situations.py say what is checked, comparison.py how; runner.py reports.
"""

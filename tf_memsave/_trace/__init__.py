"""Follows the user's Python, and changes some of what it traces: loops, branches and updates."""

"""Forking stored traces and steering them. `trunk` produces the arms of one parent; `runner` writes them as a run."""

"""One norm, forward and backward, whichever door it came through."""

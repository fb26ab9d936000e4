"""`doctor`: what this machine has, whether it computes correctly, and how fast it trains."""

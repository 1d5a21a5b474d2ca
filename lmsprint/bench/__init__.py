"""What bench.py measures, and the peers that it measures against."""

"""What bench.py measures, and the baselines that it measures against."""

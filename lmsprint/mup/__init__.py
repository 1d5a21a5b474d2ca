"""muP's check, sweep and fit."""

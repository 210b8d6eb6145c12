"""Schedules, and the primitives that they are written with."""

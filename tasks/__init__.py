"""Benchmarks: their instances, tools and graders."""

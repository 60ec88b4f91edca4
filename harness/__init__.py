"""The engine, the run store and everything that joins agents, tasks and probes."""

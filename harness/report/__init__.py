"""One offline HTML file for runs, probes, causal results and ledgers."""

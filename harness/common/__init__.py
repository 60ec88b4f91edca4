"""What every layer uses: records, paths, concurrency and plug-ins."""

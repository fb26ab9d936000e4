"""From a captured graph to WGSL dispatches, in passes. `program.compile_graph` runs them in order."""

"""Speed targets, as ratios measured side by side. docs/benchmarks.md has the methods and the figures."""

"""A benchmark turns data into probes, and a judge's judgments of them into figures with intervals, and a report."""

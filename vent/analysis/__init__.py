"""Run comparison, feature importance, environment diagnostics and the HTML report."""

"""The plan, and the formulas that recipes share to choose one."""

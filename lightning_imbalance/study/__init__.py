"""Methods times seeds: plans, runs and resumes a comparison."""

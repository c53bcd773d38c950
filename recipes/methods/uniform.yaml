# Plain shuffling and cross-entropy: the baseline.
{}

"""Real labelling: the ledger, the items of a raw pool, and the files that go to and come from people."""

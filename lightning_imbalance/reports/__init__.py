"""Tables and pictures for people. Nothing here knows a Trainer."""

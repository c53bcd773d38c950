"""Readers, splits and DataModules."""

"""Weighted fair sharing of scarce resources between tenants."""

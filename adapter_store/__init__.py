"""What exists and where: the catalog, tenants, placement, blobs and adapter formats."""

"""LAS 1.0 to 1.5, LAZ and COPC. laspy knows the point formats and lazrs the compression; the records are ours."""

"""LAS, LAZ and COPC. laspy knows the point formats and lazrs the compression; the records are ours."""

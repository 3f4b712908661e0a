"""Text files (.xyz, .pts, .csv, .tsv, .txt, .asc) as people save them."""

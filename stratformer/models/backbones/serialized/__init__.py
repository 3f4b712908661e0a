"""Transformers on patches of space-filling curves: Point Transformer V3, LitePT, Sonata, Concerto and Utonia."""

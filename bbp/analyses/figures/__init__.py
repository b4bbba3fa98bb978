"""What the analyses' figures share: their data, pages, panels and style. No figure computes a statistic."""

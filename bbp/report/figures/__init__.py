"""One file for each figure, which defines `draw(data, page)`. The figure's analysis declares it.

Results come in and a picture goes out: no figure computes a statistic.
"""

from order_calib.fitting.family import Family, Problem
from order_calib.fitting.segments import Segments
from order_calib.fitting.whole_rows import LoneScores


class TemperatureAlone(Family):
    learns = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.view = LoneScores.of(problem) if problem.lone_scores else Segments.cut(problem)

"""What a claim file states. A design that could not earn the level it seeks is refused here."""

from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from probing.settings import Record

Method = Literal["mean_difference", "leace"]
Source = Annotated[str, Field(pattern=r"^[AB](-half[12]|-boot[1-9][0-9]{0,2})?$")]
"""One of the two estimation sets, a half of it, or a bootstrap of it."""
Draws = Annotated[int, Field(ge=10, le=1000)]
"""With fewer than 10 random draws, a bound on them is luck."""
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]


def _ordered(band: tuple[int, int]) -> tuple[int, int]:
    if band[0] > band[1]:
        raise ValueError("a band is [first, last]")
    return band


Layer = Annotated[int, Field(ge=0, lt=1000)]
Band = Annotated[tuple[Layer, Layer], AfterValidator(_ordered)]
"""Its first and last layer."""


class Table(Record):
    @model_validator(mode="before")
    @classmethod
    def _knows_its_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and (unknown := [key for key in values if key not in cls.model_fields]):
            raise ValueError(f"unknown key {unknown[0]} (expected {', '.join(cls.model_fields)})")
        return values


class Bank(Table):
    generator: Literal["agreement", "arithmetic"] | None = None
    seed: int | None = None
    file: str | None = None
    run: str | None = None
    alternative: str | None = None
    """With `run`: the tool that each chosen one is set against."""
    window: int = Field(1, ge=1)
    """With `run`: how many tokens, up to the one that decides to call, interventions reach."""
    size: int | None = Field(None, ge=8, le=100_000)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.generator, self.file, self.run].count(None) != 2:
            raise ValueError("give one of generator, file and run")
        if (self.generator is None) != (self.seed is None):
            raise ValueError("generator and seed go together")
        if self.generator and (self.size is None or self.size % 2):
            raise ValueError("a generator needs an even size: its pairs balance each other in twos")
        if (self.run is None) != (self.alternative is None) or (self.window > 1 and self.run is None):
            raise ValueError("run and alternative go together, and window needs them")
        return self


class SkipExperiment(Table):
    count: int = Field(5, ge=1)
    random: Draws = 20


class DirectionExperiment(Table):
    sources: tuple[Source, ...] = Field(("A",), min_length=1)
    first_token: bool = False
    """Whether the start token is changed too. Its norm can be a hundred times that of the others."""
    random: Draws = 10

    @model_validator(mode="after")
    def _sources_differ(self) -> Self:
        if len(set(self.sources)) < len(self.sources):
            raise ValueError("a source is given twice")
        return self

    @property
    def has_independent_sources(self) -> bool:
        """Whether two of the estimates share no text."""
        return any(
            one[0] != other[0] or {one[2:], other[2:]} == {"half1", "half2"}
            for one, other in combinations(self.sources, 2)
        )


class EraseExperiment(DirectionExperiment):
    band: Band | None = None
    """The layers scanned. Default: all."""
    methods: tuple[Method, ...] = Field(("mean_difference",), min_length=1, max_length=2)
    centred: bool = True
    """Whether the projection is set to its mean, and not to zero."""

    @model_validator(mode="after")
    def _methods_fit(self) -> Self:
        if len(set(self.methods)) < len(self.methods):
            raise ValueError("a method is given twice")
        if "leace" in self.methods and not self.centred:
            raise ValueError("LEACE is always centred")
        return self


class DoseExperiment(DirectionExperiment):
    layers: tuple[Layer, ...] = Field(min_length=1)


class Experiments(Table):
    skip: SkipExperiment | None = None
    erase: EraseExperiment | None = None
    dose: DoseExperiment | None = None

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, experiment in self if experiment]


class SkipCriterion(Table):
    kind: Literal["top_layers_matter", "top_layers_specific", "bottom_layers_general"]


class EraseCriterion(Table):
    method: Method | None = None
    """Default: the criterion must hold for every method of the experiment."""


class ProfileCriterion(EraseCriterion):
    kind: Literal["map_correlation", "profile_replicates"]
    at_least: float = Field(gt=0, le=1)


class BandDamage(EraseCriterion):
    kind: Literal["band_damage"]
    band: Band
    at_least: float = Field(gt=0)
    relative: bool = False
    """Whether `at_least` is a share of the baseline margin."""


class BandRatio(EraseCriterion):
    kind: Literal["band_ratio"]
    band: Band
    other: Band
    at_least: float = Field(ge=1)


class DoseCriterion(Table):
    kind: Literal["monotone", "halved"]


class RandomChange(Table):
    kind: Literal["random_change"]
    at_most: float = Field(0.25, gt=0, lt=0.5)
    """A share of the baseline margin, under the half that the direction itself must remove."""


Criterion = Annotated[
    SkipCriterion | ProfileCriterion | BandDamage | BandRatio | DoseCriterion | RandomChange,
    Field(discriminator="kind"),
]
CORRELATIONAL = frozenset({"top_layers_matter", "top_layers_specific", "map_correlation"})
"""The criteria that put a probe's finding to a causal test."""


class Claim(Table):
    format_version: Literal[1] = 1
    name: Name
    hypothesis: str = Field(min_length=1)
    behaviour: Name
    model: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    depth: int | None = Field(None, ge=1)
    """Layer numbers are those of a model with this many blocks, and move to the same relative depth of any other."""
    level: Literal[0, 1, 2, 3]
    builds_on: Name | None = None
    """For level 3: the claim that earned level 2 with the other kind of intervention."""
    seed: NonNegativeInt
    """Of the estimation sets, the random controls, the twin and the permutations."""
    bank: Bank
    estimation: Bank
    experiment: Experiments
    criteria: tuple[Criterion, ...]

    def layer(self, number: int, block_count: int) -> int:
        """The block that ends at the same relative depth."""
        return number if self.depth is None else max(round((number + 1) * block_count / self.depth) - 1, 0)

    def layers(self, band: tuple[int, int] | None, block_count: int) -> list[int]:
        first, last = (self.layer(number, block_count) for number in band) if band else (0, block_count - 1)
        return list(range(first, last + 1))

    def dose_layers(self, block_count: int) -> list[int]:
        dose = self.experiment.dose
        return sorted({self.layer(number, block_count) for number in dose.layers}) if dose else []

    def claimed_layers(self, block_count: int) -> list[int]:
        """Where the claim says that the direction acts."""
        bands = [self.layers(each.band, block_count) for each in self.criteria if isinstance(each, BandDamage)]
        return sorted(set(self.dose_layers(block_count)).union(*bands))

    @property
    def bands(self) -> list[tuple[int, int]]:
        """Those that the criteria read."""
        return [value for criterion in self.criteria for key, value in criterion if key in ("band", "other")]

    @property
    def kinds(self) -> set[str]:
        return {criterion.kind for criterion in self.criteria}

    @model_validator(mode="after")
    def _criteria_have_their_experiments(self) -> Self:
        if not self.criteria:
            raise ValueError("a claim needs at least 1 criterion")
        erase = self.experiment.erase
        for criterion in self.criteria:
            skips, erases = isinstance(criterion, SkipCriterion), isinstance(criterion, EraseCriterion)
            if (needed := "skip" if skips else "erase" if erases else "dose") not in self.experiment.kinds:
                raise ValueError(f"the criterion {criterion.kind} needs [experiment.{needed}]")
            if erase and isinstance(criterion, EraseCriterion) and criterion.method not in (None, *erase.methods):
                raise ValueError(f"the criterion {criterion.kind} needs {criterion.method} among the methods")
        if erase and "profile_replicates" in self.kinds and len(erase.sources) < 2:
            raise ValueError("the criterion profile_replicates needs at least two sources")
        if erase and erase.band and any(first < erase.band[0] or last > erase.band[1] for first, last in self.bands):
            raise ValueError("a criterion's band reaches outside the band that is scanned")
        return self

    @model_validator(mode="after")
    def _can_earn_its_level(self) -> Self:
        if (self.level == 3) != (self.builds_on is not None):
            raise ValueError("level 3 and builds_on, the name of a level 2 claim, go together")
        doses = self.kinds & {"monotone", "halved", "random_change"}
        if self.level >= 1 and doses and not doses >= {"halved", "random_change"}:
            raise ValueError("a dose is controlled only with the criteria halved and random_change")
        if self.level < 2:
            return self
        directed = self.experiment.erase or self.experiment.dose
        if directed is None or len(self.experiment.kinds) > 1:
            raise ValueError(f"level {self.level} rests on one experiment, erase or dose")
        if not directed.has_independent_sources:
            raise ValueError(f"level {self.level} needs two sources that share no text, such as A and B")
        if "band_damage" not in self.kinds and len(doses) < 3:
            raise ValueError(f"level {self.level} needs band_damage, or all of monotone, halved and random_change")
        return self

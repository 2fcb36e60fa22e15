"""The systems that `init --from` knows, by name."""

from filterloop.migration.align_anything import ALIGN_ANYTHING
from filterloop.migration.time_r1 import TIME_R1
from filterloop.migration.trl import TRL
from filterloop.migration.verl import VERL

SYSTEMS = {system.name: system for system in (VERL, TRL, TIME_R1, ALIGN_ANYTHING)}

"""The nested tables of labelling tools as plain ones."""

from dataclasses import replace

from diptych.data.tables.conversations import table_of_answers
from diptych.data.tables.label_studio import table_of_tasks
from diptych.data.tables.table import Table


def flattened(table: Table) -> Table:
    return replace(table_of_tasks(table) or table_of_answers(table) or table, remarks=table.remarks)

from gradscope.display.summary import gradient_table as history_table  # noqa: F401

from gradscope.display.summary import gradient_table as findings_table  # noqa: F401

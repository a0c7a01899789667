from gradscope.display.summary import gradient_table

rank_table = influence_table = gradient_table

# A task for lmms-eval. It reads flowers.csv, with the columns file and answer, from the working folder.
task: flowers
dataset_path: csv
dataset_kwargs: {data_files: {test: flowers.csv}}
test_split: test
output_type: generate_until
doc_to_visual: !function pictures.of_row
doc_to_text: Which flower is this?
doc_to_target: answer
generation_kwargs: {max_new_tokens: 8}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}

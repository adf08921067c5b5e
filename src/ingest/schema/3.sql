-- Version 3 of the schema.

-- The label of a result's value, such as a battery's mode.
ALTER TABLE ampgate.command_results ADD COLUMN label text;

CREATE OR REPLACE VIEW ampgate.results AS
SELECT coalesce(time, arrived) AS time, gateway, id, status, value, reason, device, point, arrived,
    label
FROM ampgate.command_results;

// What the page offers before the first message: a prompt for each drafter, and a tree.

const object = (properties) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});

export const EXAMPLES = [
  {
    origin: "head",
    title: "Explain something",
    message: "Why is the sky blue?",
  },
  {
    origin: "ngram",
    title: "Edit some code",
    message: `Rename "total" to "result" in this function:

def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)`,
  },
  {
    origin: "grammar",
    title: "Fill in a JSON schema",
    message: "Describe the peregrine falcon as JSON.",
    schema: object({
      common_name: { type: "string", maxLength: 40 },
      scientific_name: { type: "string", maxLength: 40 },
      top_speed_km_per_hour: { type: "integer", minimum: 0, maximum: 999 },
      is_bird_of_prey: { type: "boolean" },
    }),
  },
];

const node = (parent, text, origin = "head") => ({ parent, text, origin });

export const ILLUSTRATION = {
  context: "A falcon",
  nodes: [
    node(0, null),
    node(0, "dives"),
    node(0, "is"),
    node(0, "flies"),
    node(1, "at"),
    node(1, "from"),
    node(2, "a"),
    node(4, "great"),
    node(4, "high"),
    node(7, "speed"),
    node(9, "."),
    node(9, "and", "target"),
  ],
  path: [1, 4, 7, 9, 11],
};

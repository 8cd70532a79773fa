#include "ops/cache_copy/op.h"

#include "cache/checks.h"
#include "cache/row_copy.h"
#include "core/builtins.h"
#include "core/same_view.h"
#include "latentops/check.h"

namespace latentops::ops::cache_copy {
namespace {

constexpr auto kSourceNames = LATENTOPS_CACHE_NAMES("source");
constexpr auto kTargetNames = LATENTOPS_CACHE_NAMES("target");
constexpr std::array<Choice, 3> kReorders = {
    {{"none", 0}, {"pairs_to_halves", 1}, {"halves_to_pairs", 2}}};

void check(const Args& args) {
  check_cache(kSourceNames, args.source);
  check_cache(kTargetNames, args.target);
  const int64_t rotary = rope_width(args.source);
  check_same_widths("target", args.target, "source", args.source);
  check_rank("source_slots", args.source_slots, 1, "[T]");
  check_token_count("source_slots", args.source_slots.shape[0]);
  check_shape("target_slots", args.target_slots, args.source_slots.shape);
  if (args.reorder != Reorder::none && rotary % 2 != 0) {
    refuse(ErrorKind::value, "reorder", text("none, as the rotary width is ", rotary),
           "a permutation of pairs");
  }
}

void check_indices(const Args& args) {
  check_index_range({"source_slots", args.source_slots}, slot_count(args.source), "slots");
  check_index_range({"target_slots", args.target_slots}, slot_count(args.target), "slots");
}

RowCopy as_copy(const Args& args) {
  const bool is_in_place = is_same_view(args.source.latent, args.target.latent) ||
                           (args.source.rope && is_same_view(args.source.rope, args.target.rope));
  return {parts_of(args.source), &args.source_slots, parts_of(args.target),
          &args.target_slots,    args.reorder,       is_in_place};
}

// Lifts the rule against overlap, for a target tensor that is the very same view as the source's.
void allow_in_place(Declaration& op, std::string_view target, std::string_view source) {
  const auto named = [&](std::string_view name) {
    return std::ranges::find(op.arguments, name, &Argument::name);
  };
  named(target)->may_alias = static_cast<int>(named(source) - op.arguments.begin());
}

}  // namespace

Declaration declare() {
  Schema<Args> schema;
  const Args& args = schema.args;
  add_cache(schema, kSourceNames, args.source, Role::input);
  schema.input("source_slots", args.source_slots, kIndexTypes);
  add_cache(schema, kTargetNames, args.target, Role::updated);
  schema.input("target_slots", args.target_slots, kIndexTypes);
  schema.option("reorder", args.reorder, kReorders);
  schema.check(check);
  schema.check_indices(check_indices);
  schema.reference(reference);
  add_row_copy_kernels<as_copy>(schema);
  Declaration op = schema.finish();
  allow_in_place(op, kTargetNames.latent, kSourceNames.latent);
  allow_in_place(op, kTargetNames.rope, kSourceNames.rope);
  return op;
}

}  // namespace latentops::ops::cache_copy

void latentops::cache_copy(const CacheCopyArgs& args, const Context& context) {
  run_builtin(args, context);
}

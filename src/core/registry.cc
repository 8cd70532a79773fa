#include "latentops/registry.h"

#include <memory>

#include "core/arguments.h"
#include "core/check.h"
#include "core/schema.h"

namespace latentops {
namespace {

const std::vector<const Operator*>& operators() {
  static const auto& all = *new std::vector(builtin_operators());
  return all;
}

template <class Body>
auto naming_errors(const Operator& op, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error.kind(), text("[", op.name, "] ", error.what()));
  }
}

int threads_of(const Context& context) {
  if (context.threads < 0 || context.threads > kMaxThreads) {
    refuse(ErrorKind::value, "threads", text("0 to ", kMaxThreads), text(context.threads));
  }
  return context.threads > 0 ? context.threads : num_threads();
}

}  // namespace

std::string_view version() { return LATENTOPS_VERSION; }

std::vector<const Operator*> list_operators() { return operators(); }

const Operator& find_operator(std::string_view name) {
  for (const Operator* op : operators()) {
    if (op->name == name) return *op;
  }
  refuse(ErrorKind::value, "[latentops] operator",
         one_of(operators(), [](const Operator* op) { return op->name; }), quoted(name));
}

const Argument& Operator::argument(std::string_view argument_name) const {
  for (const Argument& known : arguments) {
    if (known.name == argument_name) return known;
  }
  refuse(ErrorKind::value, text("[", name, "] argument"),
         one_of(arguments, [](const Argument& known) { return known.name; }),
         quoted(argument_name));
}

OutputSpecs Operator::output_specs(const void* args) const {
  return naming_errors(*this, [&] { return CheckedArguments(*this, args).outputs(); });
}

void Operator::check_outputs(const void* args) const {
  naming_errors(*this, [&] { CheckedArguments(*this, args).check_outputs(); });
}

size_t Operator::workspace_size(const void* args, const Context& context) const {
  return naming_errors(*this, [&] {
    const CheckedArguments checked(*this, args);
    return checked.kernel(context.reference).workspace_size(args, threads_of(context));
  });
}

void Operator::run(const void* args, const Context& context) const {
  naming_errors(*this, [&] {
    CheckedArguments checked(*this, args);
    const Kernel& kernel = checked.kernel(context.reference);
    checked.check_outputs();
    checked.check_memory();
    if (check_indices != nullptr && checked.on_cpu()) check_indices(args);

    Context ready = context;
    ready.threads = threads_of(context);
    const size_t needed = kernel.workspace_size(args, ready.threads);
    std::unique_ptr<std::byte[]> owned;
    if (context.workspace.data() != nullptr) {
      checked.check_workspace(context.workspace, needed);
    } else if (checked.on_cpu()) {
      owned = std::make_unique_for_overwrite<std::byte[]>(needed);
      ready.workspace = {owned.get(), needed};
    }
    kernel.run(args, ready, checked.device());
  });
}

}  // namespace latentops

// The list of operators. It is replaced whole, never changed, so reading it takes no lock.
#include "latentops/registry.h"

#include <algorithm>
#include <memory>
#include <mutex>

#include "core/backward.h"
#include "core/builtins.h"
#include "core/declarations.h"
#include "core/tiling.h"
#include "latentops/check.h"

namespace latentops {
namespace {

using List = std::vector<const Operator*>;
using Fresh = std::vector<std::unique_ptr<Operator>>;

// Nothing is ever freed, so that a call on another thread outlives a replacement, and the
// destructors run at exit.
class Registry {
 public:
  Registry() {
    add({.name = "", .operators = builtin_operators()}, false);
    for (Plugin& plugin : builtin_plugins()) add(std::move(plugin), false);
  }

  const List& list() const { return *list_.load(); }

  std::vector<std::string> add(Plugin plugin, bool replace) {
    Fresh fresh = operators_of(std::move(plugin));
    const std::scoped_lock lock(mutex_);
    auto next = std::make_unique<List>(list());
    std::vector<std::string> names;
    std::vector<std::pair<const Operator*, const Operator*>> takeovers;
    for (const auto& op : fresh) {
      if (std::ranges::find(names, op->name) != names.end())
        refuse(ErrorKind::value, op->name, "one operator of this name in the plug-in", "two");
      names.push_back(op->name);
      const auto old = std::ranges::find(*next, op->name, &Operator::name);
      if (old == next->end()) {
        next->push_back(op.get());
        continue;
      }
      check_takeover(**old, *op, replace);
      takeovers.emplace_back(std::exchange(*old, op.get()), op.get());
    }
    lists_.reserve(lists_.size() + 1);
    operators_.reserve(operators_.size() + fresh.size());
    for (const auto& op : fresh) adopt_tiles(*op);

    // From here on nothing fails.
    for (const auto& [old, successor] : takeovers) old->replacement = successor;
    std::ranges::move(fresh, std::back_inserter(operators_));
    list_ = lists_.emplace_back(std::move(next)).get();
    return names;
  }

 private:
  static Fresh operators_of(Plugin plugin) {
    Fresh fresh;
    const auto make = [&](Declaration declaration) {
      auto& op = fresh.emplace_back(std::make_unique<Operator>());
      static_cast<Declaration&>(*op) = validated(std::move(declaration));
      op->plugin = plugin.name;
      op->build = plugin.build;
      return op.get();
    };
    for (Declaration& declaration : plugin.operators) {
      Operator* const op = make(std::move(declaration));
      if (!op->backward.backends.empty()) op->derivative = make(backward_of(*op));
    }
    return fresh;
  }

  static void check_takeover(const Operator& old, const Operator& op, bool replace) {
    if (old.plugin != op.plugin) {
      refuse(ErrorKind::value, op.name, "a name that is free",
             "one already taken by " +
                 (old.plugin.empty() ? "a built-in" : "the plug-in " + in_quotes(old.plugin)));
    }
    require(replace, op.name, "a name that is free, or replace to be set",
            "one already taken by an earlier load of this plug-in");
    if (const std::string change = difference(old, op); !change.empty())
      refuse(ErrorKind::value, op.name, "the schema that it was first loaded with", change);
    require((old.derivative == nullptr) == (op.derivative == nullptr), op.name,
            "the schema that it was first loaded with", "a backward pass added or removed");
  }

  std::mutex mutex_;
  const List none_;
  std::atomic<const List*> list_ = &none_;
  std::vector<std::unique_ptr<List>> lists_;
  Fresh operators_;
};

Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

}  // namespace

std::string_view version() { return LATENTOPS_VERSION; }

std::vector<std::string> register_plugin(Plugin plugin, bool replace) {
  return registry().add(std::move(plugin), replace);
}

std::vector<const Operator*> list_operators() { return registry().list(); }

const Operator& find_operator(std::string_view name) {
  const List& all = registry().list();
  for (const Operator* op : all) {
    if (op->name == name) return *op;
  }
  refuse(ErrorKind::value, "[latentops] operator",
         one_of(all, [](const Operator* op) { return op->name; }), in_quotes(name));
}

const Operator& find_operator(std::string_view name, size_t args_size) {
  const Operator& op = find_operator(name);
  if (op.defaults.size() == args_size) return op;
  refuse(ErrorKind::type, text("[", name, "] args"),
         text("its struct, of ", op.defaults.size(), " bytes"), text("one of ", args_size));
}

}  // namespace latentops

from stratformer.data.fields import describe_fields, scalar_field  # noqa: F401

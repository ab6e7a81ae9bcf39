"""Django REST framework over the table `items` of a SQLite file: `drf_site.py FILE PORT`."""

import sys

import django
from django.conf import settings
from django.core.management import call_command

settings.configure(
    ROOT_URLCONF=__name__,
    SECRET_KEY="invented",
    ALLOWED_HOSTS=["127.0.0.1"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}},
    REST_FRAMEWORK={"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []},
)
django.setup()

from django.db import models  # noqa: E402
from django.urls import path  # noqa: E402
from rest_framework import generics, pagination, serializers  # noqa: E402


class Item(models.Model):
    price = models.FloatField()
    updated_at = models.TextField()

    class Meta:
        app_label, db_table, ordering = "shop", "items", ("id",)


class ItemSerializer(serializers.ModelSerializer):
    class Meta:
        model, fields = Item, "__all__"


def listing(paginator, **options):
    return generics.ListAPIView.as_view(
        queryset=Item.objects.all(),
        serializer_class=ItemSerializer,
        pagination_class=type("Pages", (paginator,), options),
    )


urlpatterns = [
    path("page", listing(pagination.PageNumberPagination, page_size=50)),
    path("offset", listing(pagination.LimitOffsetPagination, max_limit=50)),
    path("cursor", listing(pagination.CursorPagination, page_size=50, ordering="id")),
]
call_command("runserver", f"127.0.0.1:{sys.argv[2]}", use_reloader=False)
